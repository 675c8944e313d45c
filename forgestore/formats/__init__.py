"""Import and export pools in other tools' layouts."""
