"""RPM, Debian and MSI packages."""
