"""Detection of boilerplate sentences, such as greetings and offers of help, that contain no answer or claim."""

import re

_INTERJECTION = (
    r"sure(?: thing)?|certainly|of course|absolutely|ok(?:ay)?|alright|well|hello(?: there)?|hi(?: there)?"
    r"|hey(?: there)?"
    r"|no problem|you're (?:very )?welcome|(?:that's |that is |what )?(?:an? )?(?:\w+ )?(?:good|great|excellent"
    r"|interesting)"
    r" question|good luck|best of luck|(?:kind |best )regards|cheers|enjoy(?: your \w+)?|happy \w+ing|have an? \w+ \w+"
)
_COURTESY_PHRASE = (
    r"(?:i )?hope (?:this|that|it|these|you)\b|(?:please )?let me know\b|(?:please )?(?:feel free|don't hesitate) to\b"
    r"|(?:i'd |i would |i'm |i am )?(?:be )?(?:happy|glad) to (?:help|assist|explain|answer)\b|thank(?:s| you) for\b"
    r"|(?:if|should) you (?:have|need|want|'d like|would like) (?:any|more|further|additional|help|other|me|to know)\b"
    r"|is there anything\b|(?:would|do) you (?:like|want|need|have)\b.*\?|does (?:this|that) (?:help|make sense|answer)"
    r"|(?:i can|i'll|let me) (?:help|assist)\b|anything else\b.*\?|(?:how|what) (?:else )?can i\b"
    r"|i'm here (?:to help|if)"
)
_BOILERPLATE_PATTERN = re.compile(rf"\W*(?:(?:{_INTERJECTION})\b\W*)*(?:$|(?:{_COURTESY_PHRASE})[^\d:]*$)")


def is_boilerplate(sentence: str) -> bool:
    normalized = sentence.casefold().replace("’", "'")
    return len(normalized) < 240 and bool(_BOILERPLATE_PATTERN.match(normalized)) and any(map(str.isalpha, normalized))
