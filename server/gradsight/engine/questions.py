"""Registers the questions that do not carry `@question` themselves."""

from gradsight.libraries import suspects
from gradsight.project import names
from gradsight.project.files import Project
from gradsight.project.observations import question, question_about_traces

question(Project._text)
question(Project._installed_in)
question(Project._find_import)
question(Project._find_in)
question(Project._package_at)
question_about_traces(Project._watched_file)
question(names._definition_of)
question(names._imported_files)
question(suspects._is_bystander)
