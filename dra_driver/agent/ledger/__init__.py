"""Who holds which device, through either API."""
