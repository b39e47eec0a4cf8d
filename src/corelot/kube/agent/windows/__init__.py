"""The node agent on Windows, which enforces through CRI and reads Job Objects back."""
