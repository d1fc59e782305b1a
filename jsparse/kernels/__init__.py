"""The few primitives that carry all the speed. Every op is plain JAX on top of them."""
