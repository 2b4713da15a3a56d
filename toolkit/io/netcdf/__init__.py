"""Reading one netCDF file."""
