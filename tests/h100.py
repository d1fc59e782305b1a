"""Compiles for an H100 on a machine that has none, and reads the optimised program.

It needs JAX's CUDA plugin, the CUDA toolkit and jsparse's CUDA kernels. Nothing runs.
"""

import functools
import re
import shutil
from pathlib import Path

import jax
from jax.experimental import topologies

# What XLA's compiler would otherwise ask the card.
_CARD = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*?) ([a-z-]+)\((.*)$", re.MULTILINE)


@functools.cache
def _sharding():
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=_CARD)
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


class Program:
    """`function`, compiled for arguments that need only have shapes and dtypes."""

    def __init__(self, function, *arguments, donate=()):
        def on_card(x):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding())

        options = {
            "xla_gpu_cuda_data_dir": str(Path(shutil.which("nvcc")).resolve().parent.parent),
            "xla_gpu_enable_cub_radix_sort": False,  # Sizing its scratch needs a device.
        }
        lowered = jax.jit(function, donate_argnums=donate).lower(*jax.tree.map(on_card, arguments))
        compiled = lowered.compile(options)
        self.text, self.memory = compiled.as_text(), compiled.memory_analysis()

    def instructions(self, operation):
        """The result type and the rest of the line, of each instruction of this kind."""
        found = _INSTRUCTION.findall(self.text)
        return [(result, rest) for result, kind, rest in found if kind == operation]

    def custom_calls(self):
        return re.findall(r'custom_call_target="([^"]+)"', self.text)

    def callbacks(self):
        return [target for target in self.custom_calls() if "callback" in target]

    def sort_operands(self):
        """How many arrays each of XLA's sorts moves."""
        return [result.count("[") for result, _ in self.instructions("sort")]

    def loops_of_unknown_length(self):
        return [rest for _, rest in self.instructions("while") if "known_trip_count" not in rest]

    def atomic_scatters(self):
        """The result types of the scatters whose indices may repeat."""
        scatters = self.instructions("scatter")
        return [result for result, rest in scatters if "unique_indices=true" not in rest]
