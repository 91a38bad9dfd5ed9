"""Lightning callbacks: best-epoch tracking, epoch logs, progress and checkpoints."""
