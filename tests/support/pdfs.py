"""Small PDFs. A page is given as the operators that draw it."""

BLANK = ""
WHITE = "1 g 0 0 200 100 re f"
# Two pixels, red and blue, stretched over the page.
SCAN = "q 200 0 0 100 0 0 cm BI /W 2 /H 1 /BPC 8 /CS /RGB /F /AHx ID ff00000000ff> EI Q"
LOCKED = f"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>"


def words(*lines):
    return "BT /F 6 Tf 8 TL 10 90 Td " + " ".join(f"({line}) '" for line in lines) + " ET"


def pdf(*pages, trailer="", on_each_page="", catalog=""):
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    bodies = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"]
    for drawing in pages:
        page = f"/Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]/Contents {len(bodies) + 2} 0 R"
        bodies += [
            f"<<{page}{font}{on_each_page}>>",
            f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        ]
    objects = "".join(f"{number} 0 obj\n{body}\nendobj\n" for number, body in enumerate(bodies, 1))
    # Readers rebuild the table of offsets when it is missing.
    return f"%PDF-1.4\n{objects}trailer\n<</Root 1 0 R{trailer}>>\n%%EOF\n".encode("latin-1")
