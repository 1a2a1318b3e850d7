version: 1
rules:
- name: diabète
  field: icd
  match: equals
  value: '250.00'
  then: metformin
  probability: '0.8'
  counterfactual: set
  source: Guide §2
  owner: ward 3
- name: diabète
  field: icd
  match: equals
  value: '250.00'
  then: insulin
  probability: '0.2'
  counterfactual: set
  source: Guide §3
  owner: ''
- name: salmonella
  field: icd
  match: in
  value: 003.0, NA
  then: never insulin
  counterfactual: swap
  owner: ''
- name: dose
  field: mg
  match: between
  value: 0.5 to 2.5
  then: insulin or metformin
  counterfactual: 'perturb: 0.1'
  owner: ''
- name: fair
  match: contains
  value: he, she
  then: unchanged
  counterfactual: swap
  owner: ''
