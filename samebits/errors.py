"""Errors that users cause or can mend. The services map each class to one gRPC status."""


class SamebitsError(Exception):
    """An error whose message is meant for the user."""


class InvalidInputError(SamebitsError, ValueError):
    """A request, file or setting is malformed."""


class UnsupportedError(InvalidInputError):
    """The input is well formed, but asks for something that the exact program does not have."""


class NotFoundError(SamebitsError):
    """A session, adapter or checkpoint does not exist."""


class AlreadyExistsError(SamebitsError):
    """A name is taken."""


class PreconditionError(SamebitsError):
    """The request is fine, but the system is not in a state to serve it."""


class KeyRefusedError(PreconditionError):
    """A sampler wants a key that it was not given."""


class DamagedError(SamebitsError):
    """Stored bytes fail their checksum or cannot be parsed."""


class UnavailableError(SamebitsError):
    """A peer cannot be reached; a retry may succeed."""
