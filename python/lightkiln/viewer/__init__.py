"""Looking at grids and sphere clouds."""
