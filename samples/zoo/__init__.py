"""The fault zoo: real training runs, sabotaged and healthy, by which the analyzer's rules are measured.

Thresholds are settled on the "tuning" family, and figures are published from the "held-out" one.
"""

from zoo import cases, programs
from zoo.case import CASES, SEEDS, Case
from zoo.recording import record_case, run_case
from zoo.score import Outcome, analyze

__all__ = ["CASES", "SEEDS", "Case", "Outcome", "analyze", "cases", "programs", "record_case", "run_case"]
