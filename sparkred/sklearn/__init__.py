"""A scikit-learn feature selector and a rule classifier."""

from sparkred.sklearn.classifier import RuleClassifier
from sparkred.sklearn.legacy_pickles import migrate_pickle
from sparkred.sklearn.selector import ReductSelector

__all__ = ["ReductSelector", "RuleClassifier", "migrate_pickle"]

# A pickle refers to a class by its module, which must therefore be the public one.
ReductSelector.__module__ = __name__
RuleClassifier.__module__ = __name__
