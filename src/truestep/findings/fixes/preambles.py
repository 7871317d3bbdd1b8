"""Code for the top of a program that changes how its whole process computes.

None of it touches a model, so checkpoints, pickles, exports and gradients of gradients stay as they were.
Each kernel is hidden from the compiler, which would trace it where part of a compiled region runs eagerly.
"""

from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import Insert, at_top, fix
from truestep.findings.model import Fix

# Multiply-adds in a product, and its shortest side. Below either, entering oneDNN costs what it saves.
LEAST_PRODUCT, LEAST_SIDE = 2_000_000, 4
ONEDNN_PRODUCT, MASK_KERNEL = "_linear_pointwise", "bernoulli_.float"
ALLOCATOR, VALIDATION = "mallopt", "set_default_validate_args"

# oneDNN reads its second factor in either order, but copies the first unless that is in rows.
_PRODUCTS = f'''

# Multiply large float32 matrices on the CPU with oneDNN, which on some CPUs is far faster than MKL.
def new__use_onednn_products():
    def is_large(a, b, least={LEAST_PRODUCT:_}):
        if not (a.dim() == b.dim() == 2 and a.dtype == b.dtype == torch.float32):
            return False
        (m, k), (rows, n) = a.shape, b.shape
        return k == rows and m * k * n >= least and min(m, k, n) >= {LEAST_SIDE}

    def linear(x, weight, bias=None):
        weight = weight if weight.t().is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn.{ONEDNN_PRODUCT}(x, weight, bias, "none", [], "")

    def mm(a, b):
        if not is_large(a, b):
            return torch.mm(a, b, out=a.new_empty(0))
        if not a.is_contiguous() and b.numel() + len(a) * b.shape[1] < a.numel():
            return linear(b.t(), a).t().contiguous()  # the same product, with less to copy
        return linear(a, b.t())

    def addmm(bias, a, b, **scales):
        if scales or not is_large(a, b) or (bias.shape, bias.dtype) != (b.shape[1:], b.dtype):
            return torch.addmm(bias, a, b, **scales, out=a.new_empty(0))
        return linear(a, b.t(), bias.contiguous())

    def bmm(a, b):
        least = {LEAST_PRODUCT:_} * torch.get_num_threads()  # MKL gives each thread whole matrices
        if a.dim() == b.dim() == 3 and len(a) == len(b) > 0 and is_large(a[0], b[0], least):
            return torch.stack([mm(left, right) for left, right in zip(a, b)])
        return torch.bmm(a, b, out=a.new_empty(0))

    kernels = torch.library.Library("aten", "IMPL")
    if torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "{ONEDNN_PRODUCT}"):
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):  # if this ran before
            warnings.simplefilter("ignore")  # that torch's own kernels are replaced
            kernels.impl("mm", torch.compiler.disable(mm), "CPU")
            kernels.impl("addmm", torch.compiler.disable(addmm), "CPU")
            kernels.impl("bmm", torch.compiler.disable(bmm), "CPU")
    return kernels


new__onednn_products = new__use_onednn_products()  # in force for as long as this is kept
'''
_MASKS = f'''

# Draw dropout's masks on the CPU from NumPy's raw bits, which on some CPUs is far faster.
def new__use_quick_masks():
    def bernoulli_(mask, p=0.5, *, generator=None):
        if not 0 <= p <= 1:
            raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={{p}}")
        seed = mask.new_empty((), dtype=torch.int64).random_(generator=generator).item()
        draws = np.random.SFC64(seed).random_raw(mask.numel() // 2 + 1).view(np.uint32)
        ones = draws[: mask.numel()] < round(p * 2**32)
        return mask.copy_(torch.from_numpy(ones.view(np.uint8)).view(mask.shape))

    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):  # if this ran before
        warnings.simplefilter("ignore")  # that torch's own kernel is replaced
        kernels.impl("{MASK_KERNEL}", torch.compiler.disable(bernoulli_), "CPU")
    return kernels


new__quick_masks = new__use_quick_masks()  # in force for as long as this is kept
'''
_POOLING = """

# After a flatten, a gradient comes back channel by channel, and max pooling would reorder all its tensors.
def new__keep_pooling_layout():
    def backward(grad, x, *options):
        if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
            grad = grad.contiguous(memory_format=torch.channels_last)
        kernel = torch.ops.aten.max_pool2d_with_indices_backward.grad_input
        return kernel(grad, x, *options, grad_input=x.new_empty(0))

    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):  # if this ran before
        warnings.simplefilter("ignore")  # that torch's own kernel is replaced
        kernels.impl("max_pool2d_with_indices_backward", torch.compiler.disable(backward), "CPU")
    return kernels


new__pooling_layout = new__keep_pooling_layout()  # in force for as long as this is kept
"""
_KEEPING = f"""
# Keep freed memory for the next step, which would otherwise fault every page of it in again.
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).{ALLOCATOR}(-4, 0)  # M_MMAP_MAX: large blocks come from the heap too
    ctypes.CDLL(None).{ALLOCATOR}(-1, -1)  # M_TRIM_THRESHOLD: the heap never shrinks
"""
_UNCHECKED = f"""
# Distributions check their arguments and samples in every call. Turn that on again to look for a NaN.
torch.distributions.Distribution.{VALIDATION}(False)
"""
_ONE_THREAD = """
torch.set_num_threads(1)  # the operators are too small to share out
"""


def _preamble(loop: LoopProfile, advice: str, code: str) -> Fix:
    return fix(advice, at_top(loop.line, code.rstrip()))


def pooling_in_layout(loop: LoopProfile) -> Insert:
    return at_top(loop.line, _POOLING.rstrip())


def multiply_with_onednn(loop: LoopProfile) -> Fix:
    return _preamble(loop, "Multiply large matrices with oneDNN, which torch has beside MKL.", _PRODUCTS)


def draw_quick_masks(loop: LoopProfile) -> Fix:
    return _preamble(loop, "Draw dropout's masks with a quicker generator, which torch's own seeds.", _MASKS)


def keep_freed_memory(loop: LoopProfile) -> Fix:
    advice = "Have glibc keep freed memory. The process then holds on to the most that it has needed."
    return _preamble(loop, advice, _KEEPING)


def skip_validation(loop: LoopProfile) -> Fix:
    advice = "Turn off the checks of `torch.distributions`. A NaN in a parameter may then go unreported."
    return _preamble(loop, advice, _UNCHECKED)


def use_one_thread(loop: LoopProfile) -> Fix:
    return _preamble(loop, "Run the operators in one thread.", _ONE_THREAD)
