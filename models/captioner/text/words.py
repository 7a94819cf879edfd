"""The words of the default tokenizer, written from general knowledge of chest radiology.

No collection of reports was counted or consulted for it. Changing it changes every token id of
new models; saved models carry their own tokenizer.
"""

_FUNCTION = """
a about above across after again against all almost along already also although among an and
another any apparently are around as at away be because been before behind being below beneath
between beyond both but by can cannot could despite did do does down due during each either
especially even except few for from further given had has have having her here his however if in
including into is it its itself just least less many may might more most much must near nearly
neither no non none nor not now of off on once only onto or other otherwise out outside over
overall per perhaps please quite rather same several should since so some somewhat still such than
that the their then there therefore these they this those though through throughout to too toward
towards under until up upon versus very via was we well were when where whether which while whose
will with within without would yet one two three four five six first second third fourth fifth
sixth seventh eighth ninth tenth
"""

_ANATOMY = """
abdomen abdominal acromioclavicular air airspace airspaces airway airways alveolar anatomy angle
angles aorta aortic aortopulmonary apex apical apices arch arterial arteries artery atrial atrium
axilla axillary azygos base bases basal basilar biapical bibasal bibasilar bodies body bone bones
bony border borders bowel breast bronchi bronchial bronchovascular bronchus cage cardiac cardio
cardiomediastinal cardiophrenic cardiopulmonary cardiothoracic carina cava cavoatrial cervical
chest clavicle clavicles clavicular colon contour contours coronary costochondral costophrenic
diaphragm diaphragmatic diaphragms disc disk endplate endplates esophageal esophagus extrapleural
field fields fissure fissures gastric glenohumeral head heart hemidiaphragm hemidiaphragms
hemithorax hila hilar hilum humeral humerus infrahilar interstitial interstitium intrathoracic
joint joints jugular junction knob ligament lingula lingular liver lobar lobe lobes lumbar lung
lungs lymph mediastinal mediastinum midlung mitral neck nipple node nodes osseous paratracheal
parenchyma parenchymal peribronchial pericardial perihilar pleura pleural pulmonary quadrant
recess recesses retrocardiac retrosternal rib ribs scapula segment segmental shoulder shoulders
silhouette silhouettes skeletal skeleton skin soft space spaces spinal spine sternal sternum
stomach structure structures subclavian subcutaneous subdiaphragmatic subpleural subsegmental
sulci sulcus suprahilar thoracic thoracolumbar thorax thyroid tissue tissues trachea tracheal
valve vascular vascularity vasculature vein vena venous ventricle ventricular vertebra vertebrae
vertebral vessel vessels wall window zone zones
"""

_PLACE = """
adjacent anterior anteriorly aspect bilateral bilaterally central centrally dependent distal
dorsal inferior inferiorly lateral laterally left level levels location lower margin margins
medial mid middle midline overlie overlies overlying peripheral portion position positioned
positioning posterior posteriorly projecting projects proximal region regions right side sided
site superimposed superior surrounding underlying unilateral upper area areas distribution
"""

_FINDINGS = """
abnormalities abnormality abscess adenopathy aeration aneurysm arthritic arthritis aspiration
atelectasis atelectatic atherosclerosis atherosclerotic attenuation blunted blunting bronchiectasis
bronchitis bronchograms bulla bullae bullous calcification calcifications calcified calcific cancer
carcinoma cardiomegaly cavitary cavity cephalization change changes collapse collection compression
congestion congestive consolidation consolidations consolidative contusion crowding cuffing
curvature cyst cystic deformities deformity degenerative demineralization densities density
deviation dextrocurvature dextroscoliosis dilatation dilated disease dislocation displaced
ectasia ectatic edema effusion effusions elevated elevation emphysema emphysematous engorgement
enlarged enlargement eventration failure fat fibrosis fibrotic flattened flattening fluid foci focus
foreign fracture fractured fractures gas glass granuloma granulomas granulomata granulomatous ground
healed hemorrhage hernia hiatal hyperexpanded hyperexpansion hyperinflated hyperinflation
hyperlucent hypertension hypoinflated hypoinflation infection infectious infiltrate infiltrates
inflammation inflammatory injury kyphosis lesion lesions levoscoliosis loculated loss lucency lucent
lymphadenopathy malignancy markings mass masses metastases metastatic narrowing neoplasm nodular
nodularity nodule nodules obscured obstructive oedema opacification opacities opacity osteopenia
osteophyte osteophytes overload pathology pattern plaque pneumomediastinum pneumonia pneumonitis
pneumoperitoneum pneumothoraces pneumothorax process prominence reticular sarcoidosis scar scarring
sclerotic scoliosis sequela sequelae shadow shadowing shadows shift spondylosis spurring thickened
thickening tortuosity tortuous trauma tuberculosis tumor unfolded volume volumes wedge wedging
widened widening
"""

_QUALITIES = """
abnormal absent active acute additional adequate advanced aerated age apparent appropriate
asymmetric atypical benign better borderline caliber characteristic chronic clear coarse comparable
compatible complete configuration confluent consistent decreased definite dense diffuse diffusely
diminished discrete early evident expanded expansion extensive faint focal free good grade gross
grossly hazy heterogeneous high ill defined improved improvement improving incidental increase
increased increasing indeterminate inflated intact interval irregular large larger likely limit
limited limits linear little low marked markedly mild mildly minimal minimally minor moderate
moderately multifocal multilevel multiple negative new nonspecific normal normally obvious old
partial partially patchy persistent poor positive possible possibly predominantly presumed probable
probably progression progressive prominent radiopaque recent reduced relatively remote residual
resolution resolved round rounded satisfactory scattered secondary severe severely shaped sharp
significant significantly similar single size sized slight slightly small smaller smooth specific
specifically stable streaky subtle suspicious symmetric tiny top trace typical unchanged
unremarkable upright vague visible worse worsened worsening height alignment degree amount
"""

_DEVICES = """
bypass catheter catheters chamber clip clips device devices drain dual endotracheal enteric fixation
fusion generator graft grafting hardware implant lead leads line lines median metallic monitoring
nasogastric pacemaker pacer place placed placement port post postoperative postsurgical prosthesis
removal removed repair replacement resection status stent sternotomy support surgery surgical suture
sutures terminates terminating tip tracheostomy tube tubes wire wires cholecystectomy mastectomy
"""

_REPORTING = """
admission appear appearance appearing appears appreciated artifact assessment associated available
based cause clinical clinically compared comparison concern concerning consider considered
continued correlate correlation cough current date day days demonstrate demonstrated demonstrates
described detected developed development diagnosis differential difficult discussed dyspnea evaluate
evaluated evaluation evidence exam examination exclude excluded favored features fever film finding
findings follow followup frontal helpful history identified image imaged images imaging impression
include includes indicate indicated information inspiration involving known maintained measures
measuring month months note noted obtained pain patient performed portable presence present
preserved previous previously prior projection radiograph radiographic radiographically radiographs
radiological ray recommend recommended redemonstrated reflect reflecting reflects related remain
remainder remaining remains repeat represent representing represents result reveal reveals rotated
rotation scan seen show showed shows sign signs studies study suggest suggested suggesting
suggestion suggestive suggests supine suspected symptoms technique time treatment view views
visualized week weeks year years approximately diameter contains cm mm x
"""

_ACRONYMS = "AP ARDS CABG CHF COPD COVID CT CXR ET ICD IJ MRI NG PA PICC SVC TB"
_PLACEHOLDERS = "XXXX ___"
"""What de-identification commonly leaves in place of a word."""

_LISTS = (_FUNCTION, _ANATOMY, _PLACE, _FINDINGS, _QUALITIES, _DEVICES, _REPORTING)
WORDS = tuple(word for words in (*_LISTS, _ACRONYMS, _PLACEHOLDERS) for word in words.split())
