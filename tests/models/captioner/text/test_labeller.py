import pytest

from benchmarks.labeller import agreement, half, read_collection
from models.captioner.text.labeller import is_normal, label


@pytest.mark.parametrize(
    ("report", "findings"),
    [
        ("Small left pleural effusion. No pneumothorax.", "effusion"),
        ("No focal consolidation, large effusion, or pneumothorax.", ""),
        ("No pneumothorax, small left effusion.", "effusion"),
        ("No pneumothorax but there is basal atelectasis.", "atelectasis"),
        ("No edema and the heart is enlarged.", "cardiomegaly"),
        ("Cardiomegaly without edema.", "cardiomegaly"),
        ("The heart is not enlarged.", ""),
        ("The heart is normal with enlarged hila.", ""),
        ("Heart stable and large hiatal hernia.", ""),
        ("Consolidation, effusion and pneumothorax are absent.", ""),
        ("A nodule is present and the effusion has resolved.", "nodule"),
        ("The effusion has partially resolved.", "effusion"),
        ("No significant change in the right effusion.", "effusion"),
        ("Pneumonia cannot be excluded.", "pneumonia"),
        ("Possible atelectasis vs. scar.", "atelectasis scarring"),
        ("No 1.5 cm nodule.", ""),
        ("Effusion: none. Pneumothorax: small.", "pneumothorax"),
        ("Pericardial effusion. Subcutaneous emphysema.", ""),
        ("NO PLEURAL\r\nEFFUSION. MILD CARDIOMEGALY.", "cardiomegaly"),
        ("No acute cardiopulmonary abnormality\nLarge left pleural effusion", "effusion"),
        ("NO PNEUMOTHORAX\r\nLARGE EFFUSION", "effusion"),
        ("Pleura: no pneumothorax\nBones: displaced rib fracture", "fracture"),
        ("Pneumothorax: none\nEffusion: large", "effusion"),
        ("pneumothorax: none, effusion: large", "effusion"),
        ("- no pneumothorax\n- effusion", "effusion"),
        ("1) no pneumothorax\n2) effusion", "effusion"),
        ("No evidence of:\n- effusion\n- pneumothorax\nRib fracture", "fracture"),
        ("No Pleural\nEffusion or\nPneumothorax", ""),
        ("Effusion:\nNone", ""),
        ("Lungs clear without pneumothorax, rib fracture noted.", "fracture"),
        ("No pneumothorax, right effusion is present.", "effusion"),
        ("No pneumothorax and a large left effusion is present.", "effusion"),
        ("No consolidation, effusion or pneumothorax is seen.", ""),
        ("No consolidation, effusion, pneumothorax seen.", ""),
        ("Opacity raises concern for pneumonia.", "opacity pneumonia"),
        ("No concern for pneumonia.", ""),
        ("흉수가 있습니다.", ""),
    ],
)
def test_findings_and_their_denials(report, findings):
    assert label(report) == set(findings.split())


@pytest.mark.parametrize(
    ("report", "normal"),
    [
        ("Normal chest radiograph.", True),
        ("No effusion. No acute cardiopulmonary abnormality.", True),
        ("Heart size is normal and the lungs are clear.", True),
        ("Normal.", True),
        ("No pneumothorax.", False),
        ("Heart size is normal.", False),
        ("This is not a normal chest radiograph.", False),
        ("Mild cardiomegaly. No acute disease.", False),
        ("Degenerative changes of the spine. No acute findings.", False),
        ("No acute cardiopulmonary abnormality\nLarge left pleural effusion", False),
        ("Heart size normal. Lungs clear without pneumothorax, rib fracture noted.", False),
        ("Fever and cough.", False),
        ("", False),
    ],
)
def test_normal_must_be_said_outright(report, normal):
    assert is_normal(report) is normal


def test_agreement_with_the_mesh_terms_of_the_odd_open_i_reports(real_data):
    reports = read_collection(real_data / "data/formats/open-i/NLMCXR_reports.tgz")
    table = agreement(half(reports, odd=True))
    for name in ("cardiomegaly", "effusion", "atelectasis", "normal"):
        assert table[name]["f1"] >= 0.85, name
