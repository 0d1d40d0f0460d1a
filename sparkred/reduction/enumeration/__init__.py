"""Find the core, and enumerate reducts in order of size or cost.

The signature of a pair of rows is the set of attributes that discern it. A set of attributes hits a signature if they
intersect, and the reducts are the minimal sets that hit every signature. The search repeats these steps:

1. Collect the signatures of the pairs that the core does not discern, up to a fixed capacity, and keep the minimal
   ones. Often these are all of them, and the table is not read again.
2. Find the first minimal hitting sets of the known signatures by branch and bound (`kernels`).
3. Check these sets against the table, by scanning for subsets that many of them share (`verifier`). The pairs that they
   do not discern yield more signatures for step 2.

If step 2 is slow, it alternates with `local_search`. No general solver is used, because minimal sets must be listed in
a fixed order, and because such solvers are slow on signatures that overlap this much.
"""
