"""The process that runs the harness. Nothing else imports the harness, which seeds global generators and prints."""
