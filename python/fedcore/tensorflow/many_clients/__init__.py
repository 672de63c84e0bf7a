"""One client's function, compiled for many: as a loop, vectorised, or in lockstep."""
