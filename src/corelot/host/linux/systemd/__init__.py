"""Talk to systemd, for the scopes and units that corelot makes for itself."""
