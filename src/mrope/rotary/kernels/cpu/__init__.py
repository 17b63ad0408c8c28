NAME = "numba"


def supports(dtype: object) -> bool:
    return False
