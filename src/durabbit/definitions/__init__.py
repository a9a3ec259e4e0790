"""What users declare: activities, workflows, messages and their options."""
