"""Select the attributes that best predict a label, and diagnose the attributes that were not selected.

Attributes are scored on a stratified sample of the labeled rows. If the table is larger than the sample, a small class
gets up to half of an equal part of it, so that the class is never lost and weighs more than in the table.

Two models predict the label: an additive model on the whole sample (`additive_model`), and a kernel-weighted
nearest-neighbor model on up to 4,096 rows (`neighbor_model`). `scorer` combines them, `search` runs forward selection,
`interactions` finds attributes that predict only jointly, and `contrasts` finds pairs whose difference predicts.

Terms used throughout the package:

- The *explained fraction* of a set of attributes is the fraction of the null model's squared error that they remove.
- The *gain* of an attribute is the increase in the explained fraction when it is added to the selected attributes.
- An attribute is *significant* ("beats chance") if its gain passes a z-test in either model, corrected for the number
  of attributes tried.
- The *feature weight* of a selected attribute is its coefficient in the neighbor model's distance.
"""
