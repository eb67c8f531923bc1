"""What only runs that were stored by earlier releases need."""
