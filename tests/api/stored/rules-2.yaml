version: 2
rules:
- name: minors
  when: age < 18
  then: never approve
  level: must
- name: overdraft
  when: checking = overdrawn and duration >= 36
  unless: guarantor = yes
  then: decline
- name: thin cover
  when: amount > 20 * savings or savings is empty
  then: decline at least 30%
- name: tenants
  when: housing not in own, mortgage
  then: decline 70%, approve 30%
  level: hint
- name: long loans
  then: decline increases with duration
  target: 99%
- name: fairness
  then: unchanged within 1%
  level: must
  counterfactual: 'set sex: F, M'
