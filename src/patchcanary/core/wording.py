"""Counts and times as people write them."""


def counted(count: int, noun: str, *, article: bool = False) -> str:
    """A count with its noun. With `article`, one is "a" or "an".

    >>> counted(1, "frame"), counted(1, "elephant", article=True), counted(2, "person"), counted(0, "bus")
    ('1 frame', 'an elephant', '2 people', '0 buses')
    """
    if count == 1:
        return f"{'1' if not article else 'an' if noun.startswith(tuple('aeiou')) else 'a'} {noun}"
    if noun == "person":
        return f"{count} people"
    return f"{count} {noun}{'es' if noun.endswith(('s', 'x', 'sh', 'ch')) else 's'}"


def clip_time(seconds: float, decimals: int = 1) -> str:
    """A time within a video, as a player shows it.

    >>> clip_time(59.97), clip_time(3723.25, decimals=2)
    ('1:00.0', '1:02:03.25')
    """
    minutes, rest = divmod(round(abs(seconds), decimals), 60)
    hours, minutes = divmod(int(minutes), 60)
    start = f"{hours}:{minutes:02}" if hours else str(minutes)
    return f"{'-' if seconds < 0 else ''}{start}:{rest:0{3 + decimals if decimals else 2}.{decimals}f}"
