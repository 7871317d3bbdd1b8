from tests.memory.programs import gpu_of  # noqa: F401
