"""What conventional names and usual sizes suggest. It ranks findings and seeds made-up launches, and nothing else."""
