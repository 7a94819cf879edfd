"""DeXTr (Park, 2022): reports for chest radiographs, written by contrast with normal ones."""

TASK_NAME = "captioning"
