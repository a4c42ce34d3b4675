"""Sparse voxel radiance fields, after Fridovich-Keil, Yu et al.'s Plenoxels (2022)."""
