"""The labeller's rules, as regular expressions over lower-case text whose hyphens are spaces."""


def _any(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _gap(most: int) -> str:
    """A space and up to `most` words, none of which denies or starts something else."""
    return rf" (?:(?!(?:no|not|non|nor|normal|without|with|unremarkable)\b)\w+ ){{0,{most}}}?"


_HEART = r"(?:heart|cardiac (?:silhouette|size|shadow|contours?)|cardio ?mediastinal silhouette)"

FINDINGS = {
    "atelectasis": _any(r"atelecta\w+", r"(?<!vertebral )(?<!body )collapsed?"),
    "cardiomegaly": _any(
        r"cardiomegaly",
        r"cardiac enlargement",
        rf"{_HEART}{_gap(5)}(?:enlarged|enlargement|(?:is|remains) (?:\w+ly )?large)",
        rf"{_HEART}{_gap(8)}normal (?:or|to) (?:\w+ )?enlarged",
        rf"increased? (?:in )?{_HEART}",
        rf"(?:enlarged|enlargement of|large){_gap(1)}{_HEART}",
        rf"borderline {_HEART}",
        rf"{_HEART}{_gap(2)}borderline",
    ),
    "consolidation": r"consolidat\w+",
    "device": _any(
        r"catheters?|tubes?|picc|pacemaker|pacer|defibrillator|a?icd|stents?|port|generator",
        r"(?:central|venous|jugular|subclavian|ij) lines?|ett|cvc|tracheostomy",
    ),
    "edema": r"(?<!tissue )o?edema",
    "effusion": _any(r"(?<!pericardial )(?<!joint )effusions?", r"pleural fluid|hydro\w*thorax"),
    "emphysema": _any(
        r"(?<!subcutaneous )emphysema\w*|copd|bullous|bullae?",
        r"chronic obstructive",
    ),
    "fracture": r"fractur\w+",
    "granuloma": r"granulom\w+",
    "nodule": r"nodules?|mass(?:es)?(?! effect)",
    "opacity": _any(r"opacit\w+|opacifi\w+|infiltrat\w+", r"air ?space disease"),
    "pleural_thickening": _any(r"pleural (?:\w+ )?(?:thickening|plaques?)", r"thickened pleura"),
    "pneumonia": r"(?:broncho)?pneumonias?",
    "pneumothorax": r"(?:hydro|ha?emo)?pneumothora\w+|pleural air",
    "scarring": r"scars?|scarring|fibrosis|fibrotic",
}

OTHER_ABNORMALITY = _any(
    r"degenerat\w+|spondyl\w+|osteo\w+|arthr\w+|\w*scolio\w+|kypho\w+|\w*curvature|deformit\w+",
    r"calcifi\w+|athero\w+|tortu\w+|ecta\w+|unfold\w+|aneurysm\w*|dilat\w+",
    r"hyper(?:inflat|expan|aerat|lucen)\w+|hypo(?:inflat|ventilat)\w+|flatten\w+",
    r"low (?:lung )?volumes?|volumes are (?:\w+ )?low",
    r"elevat\w+|eventration|hernia|blunt\w+|thicken\w+|congest\w+|crowding|widen\w+",
    r"enlarge\w+|prominen\w+|densit\w+|lucen\w+|lesions?|\w*adenopathy|nodular\w*",
    r"clips?|sternotomy|\w*surgical|surgery|\w+ectomy|postoperative|hardware|prosthe\w+|cabg",
    r"foreign bod\w+|implant\w*|devices?|leads|stimulator|fusion|hyperostosis|spurring",
    r"abnormal|abnormalit\w+|disease|infection|tuberculosis|cancer|tumou?r|metasta\w+",
)

NORMAL = _any(
    r"(?:normal|negative|unremarkable) (?:\w+ ){0,2}?(?:chest|study|exam\w*|radiographs?|x ray)",
    r"(?:chest|study|exam\w*|radiographs?|x ray) (?:is |are )?"
    r"(?:normal|negative|unremarkable|within normal limits)",
    r"^(?:impression: )?(?:normal|negative|unremarkable)(?=\.?$)",
    r"(?:no|without|negative for) (?:\w+ ){0,3}?(?:acute|active|significant) (?:[\w,]+ ){0,4}?"
    r"(?:abnormalit\w+|disease|process\w*|findings?|pathology)",
    r"no (?:abnormalit\w+|findings|evidence of disease)",
)
# Together, these two also call a study normal.
NORMAL_HEART = _any(
    rf"{_HEART}{_gap(8)}(?:normal|unremarkable)", rf"(?:normal|unremarkable){_gap(1)}{_HEART}"
)
CLEAR_LUNGS = _any(rf"(?<!left )(?<!right )lungs?{_gap(4)}clear", r"clear lungs")

NOT_A_DENIAL = _any(
    r"(?:no|without|not) (?:\w+ ){0,2}?(?:changed?|increased?|decreased?|improve\w+|worsen\w+)",
    r"(?:not|cannot|difficult to) (?:\w+ ){0,2}?(?:excluded?|ruled? out)",
    r"(?:partial\w*|incomplete\w*|near\w*|almost|not) (?:\w+ )?(?:resol\w+|clear\w+)",
)
DENIES_NEXT = _any(
    r"no|not|without|neither|nor|negative for|(?:free|clear|absence) of",
    r"(?:resolution|removal|clearing) of|resolved",
    r"(?:evaluat\w+|assess\w*|clinical concern) (?:for|of)|history of|rule out|if",
)
DENIES_PREVIOUS = _any(
    r"(?:not|no longer) (?:\w+ )?"
    r"(?:seen|present|identified|visuali[sz]ed|visible|evident|appreciated|demonstrated|detected)",
    r"absent|resolved|removed|cleared|ruled out|excluded|unlikely",
    r"(?<=: )(?:none|no|negative)(?=[., ]*$)",
)
ANOTHER_STATEMENT = r"\b(?:is|are|persists?|remains?)\b.*(?:,|\band\b)|\b(?:with|which)\b"
NEW_CLAUSE = _any(
    r"but|however|although|though|except|whereas|(?:apart|aside) from|other than",
    r"(?:(?<=, )|(?<=and ))(?=there (?:is|are)|the (?:heart|lungs?) )",
    # "No A, small B" states B, but "No A, large B or C" is a list.
    r"(?<=, )(?=(?:small|mild|moderate|large|minimal|stable|persistent|new) (?!.*\bn?or\b))",
    r"(?<=, )(?=(?:an?|left|right|bilateral|bibasilar|severe) \w(?!.*\bn?or\b))",
    r"(?<=and )(?=an? )",
    r"(?<=, )(?=\w+(?: \w+)?:)",
)
# "No A, B is present" states B. With a second comma or a conjunction it would be a list.
TWO_STATEMENTS = (
    r"([^,]*), ((?![^,]*\b(?:n?or|and|not)\b)"
    r"[^,]*\b(?:noted|present|seen|persists?|remains?)\b[^,]*)"
)
