from authsrv.domain.writes.write_request import AttemptId, Line, Name, WriteRequest

__all__ = ["AttemptId", "Line", "Name", "WriteRequest"]
