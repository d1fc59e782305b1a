"""Dense sums of a tensor's entries over some axes."""
