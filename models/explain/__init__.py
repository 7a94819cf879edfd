"""Why a model said what it said. Each method sees a task's `Evidence`, never a concrete task."""
