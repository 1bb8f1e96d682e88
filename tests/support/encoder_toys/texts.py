"""What the toys are asked. Their vocabularies are made from these words."""

_PASSAGE = (
    "The ferry leaves the north pier at seven and reaches the island an hour later, unless the wind is "
    "from the west. In winter there is only one boat a day, so the baker, the doctor and the post all "
    "cross together, and anyone who comes late must sleep in town."
)
_PLACES = ["mill", "bridge", "school", "market", "orchard", "chapel", "quarry", "harbour", "forest", "tower"]
# No sentence comes twice, so a cut in the wrong place or at the wrong end changes the result.
_LEGS = list(zip(_PLACES, _PLACES[1:] + _PLACES[:1], strict=True))

TEXTS = [
    "ferry",
    "the boat leaves at seven.",
    _PASSAGE,
    " ".join(
        f"From the {start} a narrow road runs down to the {end}, where the people of the island wait "
        f"for the boat and talk about the wind, the rain and the old {start}."
        for start, end in _LEGS
    ),
    "Zoë met RENÉE at the Café near the North Pier 🚢!",
    "  \n the doctor comes in winter \n ",
]
QUERY = "When does the ferry leave for the island?"
LONG_QUERY = " ".join(
    f"Is there a road from the {end} to the {start}, and is it open?" for start, end in _LEGS
)
