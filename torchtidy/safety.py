"""What a fix does to the user's numbers."""

from typing import Literal

# "close" is within assert_close's defaults wherever eager is finite, and None gradients stay None.
Safety = Literal["exact", "close", "changes-training"]
SAFEST_FIRST: tuple[Safety, ...] = ("exact", "close", "changes-training")
