"""The Hermitian eigensolver for a large matrix on one GPU. `_solver` has its five stages."""
