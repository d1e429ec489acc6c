in_training = False
_cancelled = False


class InterruptProcessingException(BaseException):
    pass


def interrupt_current_processing(value=True):
    global _cancelled
    _cancelled = value


def throw_exception_if_processing_interrupted():
    if _cancelled:
        interrupt_current_processing(False)
        raise InterruptProcessingException


def cast_to(weight, dtype=None, device=None):
    return weight.to(device=device, dtype=dtype)
