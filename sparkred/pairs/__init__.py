"""Count, among the row pairs that the selected attributes do not discern, those that each other attribute discerns.

Every reduct method is built on this query. `counter` returns totals, `neighbors` counts for each row and class, and
`sampling` estimates the totals. `planner` divides a query into tasks, and `scan` runs the `kernels` in each task.

Terms:
    discern: An attribute discerns two rows if both values are present and differ (by more than the radius, if numeric).
    pair type: Labeled (two rows with different labels) or unlabeled (two rows without a label).
    undiscerned pair: A pair that no selected attribute discerns.
    indiscernible pair: A pair that no attribute at all discerns.
    full cover: A set of attributes whose only undiscerned pairs are the indiscernible ones.
    gain: The number of undiscerned pairs that a candidate attribute discerns.
    signature: The set of attributes that discern a pair.
    witness: A pair that exactly one attribute of a set discerns, which proves that this attribute is not redundant.
    dominator: An attribute that discerns every pair that another attribute discerns.
    selectivity: The estimated fraction of pairs that an attribute does not discern.
    slot: The column index of an attribute in an encoded shard.
"""
