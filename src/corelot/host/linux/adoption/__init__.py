"""Processes and containers that ran before corelot, and that it gives back."""
