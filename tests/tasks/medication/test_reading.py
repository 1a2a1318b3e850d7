import gzip
import math
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from lightning_dfdl.errors import DataError
from lightning_dfdl.tasks.medication import codes, mimic
from lightning_dfdl.tasks.medication.indications import Group, read_indications
from lightning_dfdl.tasks.medication.plain import read_visits
from lightning_dfdl.tasks.medication.visits import DrugMap, Omissions, Visit, as_samples, cleaned

TABLES = {
    "ADMISSIONS": "subject_id,hadm_id,admittime\n1,11,2150-03-01 10:00:00\n2,21,2150-01-01 08:00:00\n",
    "PATIENTS": "subject_id,gender,dob\n1,F,2100-06-01 00:00:00\n2,M,1850-01-01 00:00:00\n",
    "DIAGNOSES_ICD": "hadm_id,icd9_code\n11,0389\n21,V5861\n11,\n99,4019\n",
    "PRESCRIPTIONS": "hadm_id,startdate,drug\n11,2150-03-02 00:00:00,Late\n21,2150-01-01 00:00:00,NS\n"
    "11,2150-03-01 00:00:00,Early\n21,,Early\n21,2150-01-01 00:00:00,late\n11,2150-03-03 00:00:00,Late\n",
}
DRUGS = DrugMap("drug", {"early": ["J01CA04", "A02BC01"], "late": ["B01AA03"]})


def written(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def write_mimic(tables, case=str, packed=False):
    for name, text in tables.items():
        header, rows = text.split("\n", 1)
        data = f"{case(header)}\n{rows}".encode()
        Path(f"{case(name)}.csv{'.gz' * packed}").write_bytes(gzip.compress(data) if packed else data)
    return Path()


@pytest.mark.parametrize(("case", "packed"), [(str.upper, True), (str.lower, False)])
def test_mimic_gives_first_day_drugs_across_chunks_and_counts_the_rest(case, packed, monkeypatch):
    monkeypatch.setattr(mimic, "CHUNK_ROWS", 2)
    omitted = Omissions()
    assert cleaned(mimic.read_mimic(write_mimic(TABLES, case, packed), "drug", omitted), DRUGS, omitted) == [
        Visit("1", "2150-03-01 10:00:00", ("0389",), ("A02B", "J01C"), 49, "F"),
        Visit("2", "2150-01-01 08:00:00", ("V5861",), ("B01A",), 90, "M"),
    ]
    assert list(omitted.totals().values()) == [1, 1, 1, 1] and "ATC class were left out, such as 'NS'" in str(omitted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"PATIENTS": None}, "no PATIENTS.csv"),
        ({"DIAGNOSES_ICD": "hadm_id,icd_code\n11,0389\n"}, "no column 'icd9_code'. Did you mean 'icd_code'"),
        ({"PRESCRIPTIONS": "hadm_id,startdate,drug\n11,3/1/2150,Early\n"}, "row 2: '3/1/2150' is not a date"),
    ],
)
def test_mimic_names_what_is_wrong(change, message):
    with pytest.raises(DataError, match=message):
        mimic.read_mimic(
            write_mimic({name: text for name, text in (TABLES | change).items() if text}), "drug", Omissions()
        )


@pytest.mark.realdata
def test_the_open_demo_reads_as_a_join_of_its_tables(real_data):
    visits = mimic.read_mimic(real_data / "mimic3_demo", "drug", Omissions())
    given = pd.read_csv(real_data / "mimic3_demo" / "PRESCRIPTIONS.csv", dtype=str)
    first = given[given["startdate"] == given.groupby("hadm_id")["startdate"].transform("min")]
    assert len(visits) == 129 and len({visit.patient for visit in visits}) == 100
    expected = {(who, drug.strip()) for who, drug in zip(first["subject_id"], first["drug"], strict=True)}
    assert {(visit.patient, drug) for visit in visits for drug in visit.drugs} == expected
    assert len(cleaned(visits, DrugMap.read(real_data / "atc" / "mimic3_demo_drug_to_atc.csv"), Omissions())) > 115


def test_a_plain_table_keeps_leading_zeros_and_counts_what_is_no_code():
    text = 'Patient;Date;ICD9;Drugs;Age;Sex\n7;2020-01-05;"038.9, I10";a10ba02 aspirin;41,5;female\n'
    Path("visits.csv.gz").write_bytes(gzip.compress(text.encode()))
    omitted = Omissions()
    visits = cleaned(read_visits("visits.csv.gz"), None, omitted)
    assert visits == [Visit("7", "2020-01-05", ("0389",), ("A10B",), 41.5, "F")]
    assert "'I10'" in str(omitted) and "'aspirin'" in str(omitted)


def test_missing_values_join_no_patients_and_make_no_history():
    rows = [
        "NA,2001,250,A10B,NA",
        "NA,2002,250,A10B,n/a",
        "7,NA,250,A10B,",
        "7,2002,250,A10B,",
        "7,2002-05-01,250,A10B,",
    ]
    visits = read_visits(written("visits.csv", "\n".join(["patient,date,icd9,drugs,age", *rows])))
    assert [record["history"] for record, _ in as_samples(visits, ["A10B"])] == [()] * 5
    assert all(math.isnan(visit.age) for visit in visits)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("icd9,medicines\n250,A10B\n", "no column 'drugs'"),
        ("icd9,drugs,date,sex\n250,A10B,5/1/2020,1\n", r"(?s)2 problems.*C2 \(date\).*D2 \(sex\)"),
        ("icd9,drugs,patient\n250,A10B,1\n", "Add a column 'date'"),
        ("icd9,drugs\n250,metformin\n", "--drug-map"),
    ],
)
def test_a_bad_table_is_refused_with_the_remedy(text, message):
    with pytest.raises(DataError, match=message):
        cleaned(read_visits(written("visits.csv", text)), None, Omissions())


def test_a_cut_gzip_file_and_a_code_that_a_workbook_made_a_number_are_refused():
    Path("visits.csv.gz").write_bytes(gzip.compress(b"icd9,drugs\n250,A10B\n")[:-10])
    with pytest.raises(DataError, match="not a whole gzip file"):
        read_visits("visits.csv.gz")
    book = openpyxl.Workbook()
    for row in (["icd9", "drugs"], [389, "J01C"]):
        book.active.append(row)
    book.save("visits.xlsx")
    with pytest.raises(DataError, match="Format the column as Text"):
        read_visits("visits.xlsx")


def test_indications_group_by_diagnosis_sex_and_age():
    text = "icd9,atc,weight,sex,min_age\n38,J01CA04,2,,\n038,j01c,1,,\n250,A10B,1,F,18\n"
    assert read_indications(written("rules.csv", text)) == {
        Group("038"): {"J01C": 3},
        Group("250", "F", 18, math.inf): {"A10B": 1},
    }
    with pytest.raises(DataError, match=r"(?s)3 problems.*not an ATC code.*positive number.*not an ICD-9 category"):
        read_indications(written("rules.csv", "icd9,atc,p\n250.01,insulin,0\n"))


@pytest.mark.parametrize(
    ("code", "section", "category"),
    [("4280", "420", "428"), ("25001", "249", "250"), ("V5861", "V50", "V58"), ("E8790", "E878", "E879")],
)
def test_a_diagnosis_finds_its_ancestors(code, section, category):
    assert codes.icd9_path(code) == ["root", f"section {section}", f"category {category}", code]
