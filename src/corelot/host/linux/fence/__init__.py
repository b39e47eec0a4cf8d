"""Keep other processes and interrupts off dedicated CPUs (`isolate_host`)."""
