"""The barotropic vorticity equation on the sphere."""
