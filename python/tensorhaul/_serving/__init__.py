"""What an inference server's loader needs, whichever server it is."""
