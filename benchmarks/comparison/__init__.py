"""The parts of compare.py: the works, one measurement, the results file, the tables and the chart."""
