"""What runs at a site: the ClientApp, the one local loop and the site's own state."""
