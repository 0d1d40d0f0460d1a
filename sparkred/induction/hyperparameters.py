"""Tuned constants of the rule list learner.

Losses and penalties are in units of one misclassified row of weight 1. The *regularization* is a factor on the
complexity penalty, which the learner chooses for each sample.
"""

MIN_CLASS_FREQUENCY = 200  # in the sample; with less, no rule for a rare class would offset its penalty

# Pilot run: a cross-validation that estimates the error rate, from which the regularization follows.

PILOT_FOLD_COUNT = 4  # each pilot list is evaluated on one of this many folds, and learned on the others
PILOT_TARGET_HELD_OUT_ROWS = 1500  # no further fold is evaluated once this many rows have been held out
PILOT_MAX_ROWS = 8192  # a larger sample is subsampled to this size for the pilot run
PILOT_REGULARIZATION = 1.5  # the regularization of the pilot lists

# Regularization = MIN_REGULARIZATION * (errors per class) ** REGULARIZATION_EXPONENT, clipped.

MIN_REGULARIZATION = 0.7  # the lower limit, reached at one error per class
MAX_REGULARIZATION = 12.0  # the upper limit, before RISK_REGULARIZATION_FACTOR
REGULARIZATION_EXPONENT = 0.32  # how fast the regularization grows with the number of errors

# Sequential covering: builds the initial list, by smoothed precision.

DEFAULT_MAX_CONDITIONS = 10  # conditions per rule, unless `max_conditions` is set
COVERING_RULE_PENALTY = 4.0  # added to the denominator of a rule's precision, which favors larger rules
COVERING_PENALTY_PER_NAT = 0.2  # added likewise for each nat of description length, at a regularization of 1
COVERING_REGULARIZATION_EXPONENT = 0.75  # COVERING_PENALTY_PER_NAT grows with this power of the regularization
MAX_CANDIDATE_CLASSES = 32  # each step grows a candidate rule for this many of the largest remaining classes
MAX_ALWAYS_REGROW_CLASSES = 3  # with more remaining classes, candidates of earlier steps are reused
MIN_CANDIDATE_REUSE_FRACTION = 0.9  # a candidate is regrown once less than this fraction of its weight is uncovered
LOW_SCORE_THRESHOLD = 0.2  # a rule with a lower smoothed precision is added only to a short list
LOW_SCORE_MAX_LIST_LENGTH = 50  # the list length from which such a rule ends the covering

# Pruning and refinement: optimize the loss of the whole list, by net gain.

RULE_PENALTY = 0.1  # the loss that each rule must save, regardless of its conditions
PENALTY_PER_NAT = 0.14  # the loss that each nat of description length must save, at a regularization of 1
LOG_LOSS_PER_DESCRIPTION_NAT = 4  # nats of log loss that justify one nat of description; 1 under risk ranking
INITIAL_PRUNING_FACTOR = 0.5  # scales the regularization for the pruning that precedes refinement
REFINEMENT_PASS_COUNT = 2  # passes in which each rule is refitted to the list around it
EXCESS_RULES_DIVISOR = 4  # each round of enforcing `max_rules` drops 1 + (excess rules) // this many rules

# Overlap: a rule should also be accurate when read alone, so it is penalized for matching rows of other classes that
# earlier rules decide.

COVERING_OVERLAP_WEIGHT = 0.3  # the relative weight of such a row during covering
REFINEMENT_OVERLAP_WEIGHT = 0.1  # the relative weight of such a row during refinement
# Above this sample size both weights fall as 1 / rows, since small rules can then rightly depend on earlier ones.
MAX_FULL_OVERLAP_WEIGHT_ROWS = 4000

# Alternative lists, which compete with the first one.

TOP_RULE_COUNT = 8  # the attributes of this many best rules of each list form the reduced attribute set
MIN_ATTRIBUTE_REDUCTION_FACTOR = 5  # a list is learned on that set if it is over this many times smaller than all
MAJORITY_CLASS_THRESHOLD = 0.6  # above this class prior, a list is learned with that class as the default
MAJORITY_DEFAULT_TOLERANCE = 0.5  # that list is preferred up to this multiple of sqrt(loss) in additional loss

# Risk ranking: where accuracy says little, the list also separates segments that differ only in their probabilities.

NO_SKILL_ERROR_RATIO = 0.95  # a pilot error above this fraction of the majority-class error means no skill
UNEQUAL_COST_RATIO = 1.5  # class weights count as unequal above this ratio of the largest to the smallest
MIN_RISK_RANKING_ROWS = 40  # a smaller sample can pass no significance test, so only its accuracy counts
RISK_REGULARIZATION_FACTOR = 2.5  # multiplies the regularization by up to this much under unequal costs or no skill
MAX_SPLIT_CLASSES = 3  # a split of a rule is sought for this many of its largest classes
INHERITED_CONDITION_COST = 1.0  # in nats, for a condition that a split copies from its rule
FULL_STRICTNESS_ERROR_RATIO = 0.5  # the significance test is relaxed below this fraction of the majority-class error
RULE_SIGNIFICANCE_MARGIN = 2.0  # nats of log loss that a rule must save beyond its description length
LIST_SIGNIFICANCE_MARGIN = 4.0  # the same for the whole list, which keeps pure noise from yielding rules
EVIDENCE_TIE_TOLERANCE = 0.1  # in nats; two lists whose evidence differs by less are equally good

# Threshold rounding.

ROUNDING_TOLERANCE_PER_ERROR_RATE = 10  # the gain that a rounder threshold may cost, as a multiple of the error rate
MAX_ROUNDING_TOLERANCE = 2.0  # the upper limit of that gain
