"""The kernels of sparse linear algebra. All of their indices are int32."""
