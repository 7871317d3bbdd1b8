"""Keeping truestep's wrappers out of what the script sees of an error."""


def leave_out_this_frame(error: BaseException) -> None:
    """So that the script's own `traceback.print_exc()` shows what it would have."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next
