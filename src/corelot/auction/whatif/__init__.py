"""What `plan` asks beyond placement: drains, utilisation and where VMs could move."""
