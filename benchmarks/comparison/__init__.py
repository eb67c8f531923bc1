"""The parts of compare.py: staging the data, one measurement, the results file, the tables and the chart."""
