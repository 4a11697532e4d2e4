"""From multipliers and a sampling rate to epsilon. The proofs are in docs/certificate.md."""
