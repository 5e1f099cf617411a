"""The result of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    remedy: str | None = None  # what to do about a failure; None if the check passed

    def __str__(self) -> str:
        if self.remedy is None:
            return f"ok    {self.subject}: {self.text}"
        return f"FAIL  {self.subject}: {self.text}\n      {self.remedy}"
