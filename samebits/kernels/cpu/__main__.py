"""`python -m samebits.kernels.cpu` compiles the kernels into the disk cache."""

from samebits.kernels import select

select("cpu").warm_up()
