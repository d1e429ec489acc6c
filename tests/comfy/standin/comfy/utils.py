import zlib


def string_to_seed(text):
    return zlib.crc32(text.encode())
